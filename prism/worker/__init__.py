"""The workers, which a program in any language drives in JSON Lines."""
