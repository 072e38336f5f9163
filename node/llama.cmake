# scripts/setup-llama has CMake read this. It leaves out the libraries of llama.cpp's own programs,
# which we never load and which are slow to compile.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
