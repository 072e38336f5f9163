# scripts/setup has CMake read this when it builds llama-cpp-python. It leaves out the libraries
# of llama.cpp's own programs, which we never load and which take most of the time to compile.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
