"""Tool calls: a file for each style that models write them in, with its reader and its grammar."""
