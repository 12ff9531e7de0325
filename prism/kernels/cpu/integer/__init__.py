"""Products with integer weights of two to eight bits, by multiplication.

A vector's lane holds four columns of one row, which are called a quad, and the quad's activations are broadcast.
Activations are rounded to integers once, and every kernel then does the same arithmetic in the same order.
"""
