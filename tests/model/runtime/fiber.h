// A thread of the kernel: a stack, and a place to go on from.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <vector>

namespace dg::model {

// swapcontext makes a system call at each switch, which would be most of a run's time.
struct Context {
  void* words[5];

  [[noreturn, gnu::noinline]] void jump() { __builtin_longjmp(words, 1); }

  [[gnu::noipa]] void switch_to(Context& other) {
    if (!__builtin_setjmp(words)) other.jump();
  }
};

class Fiber {
 public:
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  ~Fiber() { free(); }

  // Runs until the fiber pauses. The first call enters `body`, which never returns.
  [[gnu::noipa]] void resume(void (*body)()) {
    if (stack_) return scheduler_.switch_to(context_);
    stack_ = take_stack();
    static ucontext_t entry;
    static const int once [[maybe_unused]] = getcontext(&entry);
    entry.uc_stack.ss_sp = stack_;
    entry.uc_stack.ss_size = stack_bytes;
    makecontext(&entry, body, 0);
    if (!__builtin_setjmp(scheduler_.words)) setcontext(&entry);
  }

  void pause() { context_.switch_to(scheduler_); }

  void free() {
    if (stack_) spare_.push_back(stack_);
    stack_ = nullptr;
  }

  bool holds(const void* address) const {
    return uintptr_t(address) - uintptr_t(stack_) < stack_bytes;
  }

 private:
  // Not a power of two, or the tops of all stacks would share a few cache sets.
  static constexpr size_t stack_bytes = 96 * 1024 + 320;

  static char* take_stack() {
    if (spare_.empty()) {
      constexpr size_t count = 1024;
      void* stacks = mmap(nullptr, count * stack_bytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (stacks == MAP_FAILED) abort();
      for (size_t i = 0; i < count; ++i) spare_.push_back((char*)stacks + i * stack_bytes);
    }
    char* stack = spare_.back();
    spare_.pop_back();
    return stack;
  }

  static inline Context scheduler_;
  static inline std::vector<char*> spare_;
  Context context_;
  char* stack_ = nullptr;
};

}  // namespace dg::model
