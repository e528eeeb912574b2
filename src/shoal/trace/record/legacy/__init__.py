"""Records calls on torch 2.11 to 2.13, whose groups have no hooks. It can go when they do."""
