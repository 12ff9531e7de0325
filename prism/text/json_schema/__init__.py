"""Hold JSON to a JSON Schema: with a grammar while it is written, and with a validator once it is whole.

llguidance has a compiler for JSON Schema, but it rounds every number to a float and refuses many keywords. So the
grammar is written here, and llguidance only runs it. It may allow more than the schema does, where no grammar could
tell. The validator has the last word.
"""
