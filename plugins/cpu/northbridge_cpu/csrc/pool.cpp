// A job never waits for a thread to turn up: whoever is running takes the tasks that are left.
// So a busy machine costs the cores that it takes away, and no more.
#include "pool.h"

#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace {

constexpr Int MAX_THREADS = 512, HUGE_PAGE = 2 << 20;
// Long enough to bridge the Python between two kernels, short enough to leave an idle core idle.
constexpr Int SPIN_MICROSECONDS = 300;

struct alignas(64) Share {
    std::atomic<Int> next{0};
    Int end = 0;
};

class Pool {
  public:
    std::mutex in_use;
    std::atomic<Int> threads{1};

    void run(Int count, void (*task)(const void*, Int), const void* context) {
        for (; started_ < threads; started_++) std::thread(&Pool::serve, this, started_).detach();
        task_ = task, context_ = context, sharers_ = least(threads, count);
        for (Int i = 0; i < sharers_; i++) {
            shares_[i].next.store(count * i / sharers_, std::memory_order_relaxed);
            shares_[i].end = count * (i + 1) / sharers_;
        }
        job_++;
        if (sleepers_ > 0) {
            {
                std::lock_guard<std::mutex> lock(bed_);
            }
            alarm_.notify_all();
        }
        work(0);
        job_++;
        for (Patience patience(10 * SPIN_MICROSECONDS); helpers_ > 0;)
            if (!patience.spin()) std::this_thread::sleep_for(std::chrono::microseconds(50));
    }

  private:
    void work(Int self) noexcept {
        for (Int i = 0; i < sharers_; i++) {
            Share& share = shares_[(self + i) % sharers_];
            while (share.next.load(std::memory_order_relaxed) < share.end) {
                Int index = share.next.fetch_add(1, std::memory_order_relaxed);
                if (index < share.end) task_(context_, index);
            }
        }
    }

    void serve(Int self) {
        for (Int finished = 0;;) {
            Int job = 0;
            auto called = [&] { return (job = job_) % 2 && job != finished && self < threads; };
            for (Patience patience(SPIN_MICROSECONDS); !called();) {
                if (patience.spin()) continue;
                // Any new job ends the sleep, even one that is over by then: more will follow.
                std::unique_lock<std::mutex> lock(bed_);
                sleepers_++;
                alarm_.wait(lock, [&] { return job_ != job && self < threads; });
                sleepers_--;
                patience = Patience(SPIN_MICROSECONDS);
            }
            helpers_++;
            if (job_ == job && self < sharers_) work(self);
            helpers_--;
            finished = job;
        }
    }

    Int started_ = 1;
    alignas(64) std::atomic<Int> job_{0};  // Odd while a job is open to helpers.
    void (*task_)(const void*, Int) = nullptr;
    const void* context_ = nullptr;
    Int sharers_ = 0;
    alignas(64) std::atomic<Int> helpers_{0};
    alignas(64) std::atomic<Int> sleepers_{0};
    std::mutex bed_;
    std::condition_variable alarm_;
    Share shares_[MAX_THREADS];
};

// Never destroyed, since its threads run until the process ends.
Pool& pool = *new Pool;

struct Buffer {
    void* data = nullptr;
    Int bytes = 0;
    ~Buffer() { std::free(data); }
};

}  // namespace

void set_threads(Int count) {
    std::lock_guard<std::mutex> lock(pool.in_use);
    pool.threads = most(1, least(count, MAX_THREADS));
}

Int thread_count() { return pool.threads; }

void run_tasks(Int count, void (*task)(const void*, Int), const void* context) {
    std::unique_lock<std::mutex> lock(pool.in_use, std::try_to_lock);
    if (lock && pool.threads > 1) return pool.run(count, task, context);
    for (Int index = 0; index < count; index++) task(context, index);
}

void* scratch_bytes(Scratch use, Int bytes) {
    thread_local Buffer buffers[Int(Scratch::count)];
    Buffer& buffer = buffers[Int(use)];
    if (bytes > buffer.bytes) {
        // Room to spare costs nothing until it is touched, and saves faulting it all in again.
        const Int alignment = bytes >= HUGE_PAGE ? HUGE_PAGE : 64;
        const Int room = round_up(bytes + bytes / 2, alignment);
        std::free(buffer.data);
        buffer.data = std::aligned_alloc(alignment, room);
        buffer.bytes = buffer.data ? room : 0;
        if (!buffer.data) fail("out of memory for %lld bytes of workspace", (long long)bytes);
#if defined(MADV_HUGEPAGE)
        if (alignment == HUGE_PAGE) madvise(buffer.data, room, MADV_HUGEPAGE);
#endif
    }
    return buffer.data;
}

Int now_microseconds() {
    auto now = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration_cast<std::chrono::microseconds>(now).count();
}

bool Patience::spin() {
    if (++spins_ % 256) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
        return true;
    }
    if (!deadline_) deadline_ = now_microseconds() + microseconds_;
    if (now_microseconds() > deadline_) {
        spins_--;
        return false;
    }
    std::this_thread::yield();
    return true;
}
