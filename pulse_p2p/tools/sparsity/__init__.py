"""Will it work for my run? What a trainer's checkpoints say about its patches.

series   which checkpoints are meant, and their steps
measure  `sparsity`, which really encodes each update, and counts what changes in it
report   what it finds, as tables and as plots
"""
