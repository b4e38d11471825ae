#include "exchange.h"

#if defined(__linux__)
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstring>
#include <ctime>

#include "pool.h"

namespace {

constexpr Int SLOT_BYTES = 128 << 10;
constexpr Int SPIN_MICROSECONDS = 1000;
constexpr long NANOSECONDS_BETWEEN_CHECKS = 50'000'000;

// Only one rank advances a counter. It may wrap.
struct alignas(64) Counter {
    std::atomic<uint32_t> value, sleepers;

    void advance() {
        value++;
        if (sleepers) syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
    bool reached(uint32_t wanted) const { return int32_t(value - wanted) >= 0; }
};

// Two slots, so that the writer fills one while the other is being read.
struct Channel {
    Counter written, read;
    alignas(64) bool gave_up;  // In a rank's channel to itself.
    Byte slots[2][SLOT_BYTES];
};

// A rank's channel to itself carries its part of collectives, and all ranks read that one.
Channel& channel(const Group& group, Int from, Int to) {
    return reinterpret_cast<Channel*>(group.memory)[to * group.ranks + from];
}

struct flock lock_of(Int rank) {
    struct flock lock = {};
    lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = rank, lock.l_len = 1;
    return lock;
}

// The kernel drops a rank's lock however its process ends.
bool has_left(const Group& group, Int peer) {
    struct flock lock = lock_of(peer);
    return fcntl(group.file, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

// The ranks are out of step from here on, so this one tells the others and makes no more calls.
void give_up(const Group& group) {
    channel(group, group.rank, group.rank).gave_up = true;
    struct flock lock = lock_of(group.rank);
    lock.l_type = F_UNLCK;
    fcntl(group.file, F_OFD_SETLK, &lock);
}

void check_in_step(const Group& group) {
    if (channel(group, group.rank, group.rank).gave_up) fail("this communicator failed earlier");
}

void wait_for(const Group& group, Int peer, Counter& counter, uint32_t wanted, bool joined = true) {
    for (Patience patience(SPIN_MICROSECONDS); patience.spin();)
        if (counter.reached(wanted)) return;
    const Int deadline = now_microseconds() + group.timeout_microseconds;
    while (true) {
        // In this order, a peer that did its part and then left is no failure.
        const bool left = joined && has_left(group, peer);
        const uint32_t seen = counter.value;
        if (counter.reached(wanted)) return;
        const bool late = now_microseconds() > deadline;
        if (left || late) give_up(group);
        if (left) fail("rank %d of this group has ended or closed its communicator", int(peer));
        if (late)
            fail("rank %d of this group did not answer within %g s", int(peer),
                 group.timeout_microseconds / 1e6);
        const timespec nap = {0, NANOSECONDS_BETWEEN_CHECKS};
        counter.sleepers++;
        syscall(SYS_futex, &counter.value, FUTEX_WAIT, seen, &nap, nullptr, 0);
        counter.sleepers--;
    }
}

// Offers some bytes to all ranks, waits for theirs, and returns the slot that holds them. That
// slot is not written again before the round after next, by when every rank has read it.
Int share(const Group& group, const Byte* data, Int bytes, bool joined = true) {
    check_in_step(group);
    Channel& mine = channel(group, group.rank, group.rank);
    const uint32_t round = mine.written.value;
    if (bytes > 0) std::memcpy(mine.slots[round % 2], data, bytes);
    mine.written.advance();
    for (Int peer = 0; peer < group.ranks; peer++)
        wait_for(group, peer, channel(group, peer, peer).written, round + 1, joined);
    return round % 2;
}

}  // namespace

Int exchange_bytes(Int ranks) { return ranks * ranks * sizeof(Channel); }

void join_group(const Group& group) {
    struct flock lock = lock_of(group.rank);
    if (fcntl(group.file, F_OFD_SETLK, &lock))
        fail("cannot lock shared memory: %s", strerror(errno));
    share(group, nullptr, 0, false);
}

void all_reduce(const ReduceCall& call, const Kernels& kernels) {
    const Group& group = call.group;
    const Int item = bytes_of(call.dtype), stride = (group.ranks + 1) * sizeof(Channel);
    for (Int done = 0; done < call.count * item; done += SLOT_BYTES) {
        const Int bytes = least(SLOT_BYTES, call.count * item - done);
        const Byte* first = channel(group, 0, 0).slots[share(group, call.data + done, bytes)];
        kernels.sum(call.dtype, first, stride, group.ranks, bytes / item, call.data + done);
    }
}

void all_gather(const GatherCall& call) {
    const Group& group = call.group;
    Int widest = 0, out_row = 0;
    for (Int rank = 0; rank < group.ranks; rank++)
        widest = most(widest, call.row_bytes[rank]), out_row += call.row_bytes[rank];
    for (Int done = 0; done < call.rows * widest; done += SLOT_BYTES) {
        auto end_of = [&](Int rank) {
            return least(done + SLOT_BYTES, call.rows * call.row_bytes[rank]);
        };
        const Int slot = share(group, call.part + done, end_of(group.rank) - done);
        for (Int rank = 0, column = 0; rank < group.ranks; column += call.row_bytes[rank++]) {
            const Int width = call.row_bytes[rank];
            for (Int at = done, bytes; at < end_of(rank); at += bytes) {
                bytes = least(width - at % width, end_of(rank) - at);
                std::memcpy(call.out + at / width * out_row + column + at % width,
                            channel(group, rank, rank).slots[slot] + (at - done), bytes);
            }
        }
    }
}

void send_message(const MessageCall& call) {
    check_in_step(call.group);
    Channel& line = channel(call.group, call.group.rank, call.peer);
    for (Int done = 0; done < call.bytes; done += SLOT_BYTES) {
        const uint32_t piece = line.written.value;
        wait_for(call.group, call.peer, line.read, piece - 1);
        std::memcpy(line.slots[piece % 2], call.data + done, least(SLOT_BYTES, call.bytes - done));
        line.written.advance();
    }
}

void receive_message(const MessageCall& call) {
    check_in_step(call.group);
    Channel& line = channel(call.group, call.peer, call.group.rank);
    for (Int done = 0; done < call.bytes; done += SLOT_BYTES) {
        const uint32_t piece = line.read.value;
        wait_for(call.group, call.peer, line.written, piece + 1);
        std::memcpy(call.data + done, line.slots[piece % 2], least(SLOT_BYTES, call.bytes - done));
        line.read.advance();
    }
}
#endif
