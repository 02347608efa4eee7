// Runs CUDA source on the host. Each thread of a block is a fibre that runs until it returns or
// meets a barrier, so a missing barrier makes a thread read shared memory before it is written.
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))

struct Dim {
  unsigned x, y;
};
static Dim gridDim, blockDim, blockIdx, threadIdx;
__shared__ char shared_memory_exists __attribute__((used));
extern char __start_shared_memory[], __stop_shared_memory[];

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
  return a > b ? a : b;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// These two are single PTX instructions on a GPU.
inline float half_to_float(unsigned short bits) {
  float size = (bits & 0x7c00) == 0x7c00 ? __uint_as_float(0x7f800000 | (bits & 0x3ff) << 13)
                                         : __uint_as_float((bits & 0x7fff) << 13) * 0x1p112f;
  return bits & 0x8000 ? -size : size;
}

inline unsigned short float_to_half(float value) {
  unsigned sign = __float_as_uint(value) >> 16 & 0x8000, size = __float_as_uint(value) & 0x7fffffff;
  if (value != value) return 0x7e00;
  if (__uint_as_float(size) >= 65520) return sign | 0x7c00;
  if (size < 113u << 23) return sign | (unsigned)__builtin_rintf(__uint_as_float(size) * 0x1p24f);
  return sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

namespace shim {
enum Status { OK, MEMORY_FAULT, UNDEFINED_BEHAVIOUR, WRONG_ARGUMENTS, DIVERGENT_BARRIER };
constexpr int STACK = 1 << 16;

struct Fibre {
  ucontext_t context;
  bool done;
  char stack[STACK];
};
static Fibre* current;
static ucontext_t scheduler;
static sigjmp_buf on_fault;
static void (*body)();

static void run_fibre() {
  body();
  current->done = true;
}

static void fault(int signal) {
  siglongjmp(on_fault, signal == SIGSEGV ? MEMORY_FAULT : UNDEFINED_BEHAVIOUR);
}

// Odd blocks run their threads backwards, so that no result can lean on one order.
static Status run_block(Fibre* fibres, unsigned threads) {
  memset(__start_shared_memory, 0xff, __stop_shared_memory - __start_shared_memory);  // NaN
  for (bool first = true;; first = false) {
    unsigned done = 0;
    for (unsigned i = 0; i < threads; i++) {
      unsigned thread = blockIdx.x % 2 ? threads - 1 - i : i;
      threadIdx = {thread % blockDim.x, thread / blockDim.x};
      current = fibres + thread;
      if (first) {
        current->done = false;
        current->context.uc_stack = {.ss_sp = current->stack, .ss_size = STACK};
        current->context.uc_link = &scheduler;
        makecontext(&current->context, run_fibre, 0);
      }
      swapcontext(&scheduler, &current->context);
      done += current->done;
    }
    if (done) return done == threads ? OK : DIVERGENT_BARRIER;
  }
}

static Status run_grid() {
  const unsigned threads = blockDim.x * blockDim.y;
  static Fibre* fibres = (Fibre*)malloc(1024 * sizeof(Fibre));
  for (unsigned thread = 0; thread < threads; thread++) getcontext(&fibres[thread].context);
  const int signals[] = {SIGSEGV, SIGILL, SIGTRAP, SIGFPE};
  struct sigaction action = {}, previous[4];
  action.sa_handler = fault;
  for (int i = 0; i < 4; i++) sigaction(signals[i], &action, previous + i);
  Status status = (Status)sigsetjmp(on_fault, 1);
  for (blockIdx.y = 0; !status && blockIdx.y < gridDim.y; blockIdx.y++)
    for (blockIdx.x = 0; !status && blockIdx.x < gridDim.x; blockIdx.x++)
      status = run_block(fibres, threads);
  for (int i = 0; i < 4; i++) sigaction(signals[i], previous + i, nullptr);
  return status;
}

// Arguments arrive as cuLaunchKernel takes them, with their sizes added so that they can be
// checked.
template <class... Parameters>
Status launch(void (*kernel)(Parameters...), const Dim* dims, void** arguments, const int* sizes,
              int count) {
  int i = 0;
  if (count != sizeof...(Parameters) || !(... && (sizes[i++] == sizeof(Parameters))))
    return WRONG_ARGUMENTS;
  static void (*saved_kernel)(Parameters...);
  static void** saved_arguments;
  saved_kernel = kernel, saved_arguments = arguments;
  struct Call {  // braces evaluate its arguments in order
    Call(Parameters... values) { saved_kernel(values...); }
  };
  body = [] {
    int next = 0;
    Call{*(Parameters*)saved_arguments[next++]...};
  };
  gridDim = dims[0], blockDim = dims[1];
  return run_grid();
}
}  // namespace shim

inline void __syncthreads() { swapcontext(&shim::current->context, &shim::scheduler); }

#define EXPORT(kernel)                                                                             \
  extern "C" int launch_##kernel(const Dim* dims, void** arguments, const int* sizes, int count) { \
    return shim::launch(kernel, dims, arguments, sizes, count);                                    \
  }
