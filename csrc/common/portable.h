// PS_ANYWHERE marks a function that both CPU and GPU code call.
#pragma once

#ifdef __CUDACC__
#define PS_ANYWHERE __host__ __device__
#else
#define PS_ANYWHERE
#endif
