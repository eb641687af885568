# llama-cpp-python forces llama.cpp's "common" library on but never loads it, and it is a large
# part of the build. A plain variable set after each project() call hides the forced cache entry.
set(LLAMA_BUILD_COMMON OFF)
