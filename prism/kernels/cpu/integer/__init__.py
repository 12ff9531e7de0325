"""Products with integer weights of two to eight bits, by multiplication.

A vector's lane holds four columns of one row, which are called a quad, and the quad's activations are broadcast.
Activations are rounded once for each run of 32 columns, and all sums within a run are exact.
"""
