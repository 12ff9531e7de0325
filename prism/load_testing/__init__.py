"""The load tester. Users import it from `prism.load`."""
