"""Whatever runs a version. A node only fills the home, and these read from it.

folders, hook   a Hugging Face folder for each version, and the volunteer's commands
engine          what every external engine shares: the steps of an update, and one small interface
external/       one file for each such engine, which both updates it and generates with it
started/        a vLLM that the node starts, watches and stops
plugins/        what that vLLM loads of ours: the sampler, and a guard for its routes
fit             whether an engine runs the same model as the run
sparse_disk     vLLM's patch files
drawing         one request to an engine, and the chunks of its answer
stints          what the thread that updates an engine tells the jobs that run on it
generating, job an external engine as a volunteer's backend, and one job on it
outputs         folders, an engine and hooks, put together for `node --out` and `node --engine`
builtin/        the built-in server
choices         what the command line offers
"""
