# The kernels' own checks, for where Python cannot go: another architecture, sanitizers, and the CUDA sources
# compiled as C++ against shim/. CUB has no stand-in, so sort.cu is left out.
list(FILTER cuda_sources EXCLUDE REGEX "/sort\\.cu$")
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -Wno-unknown-pragmas)
add_executable(self_test main.cpp check_columns.cpp check_fit.cpp check_score.cpp check_search.cpp ${cuda_sources})
target_include_directories(self_test PRIVATE shim)
target_compile_features(self_test PRIVATE cxx_std_20)
find_package(Threads REQUIRED)
target_link_libraries(self_test PRIVATE kernels Threads::Threads)
