// Collectives and messages between the ranks of one machine, through memory that they all map.
#pragma once

#include "calls.h"

struct Group {
    Byte* memory;
    Int file;  // Each rank holds a lock on the byte of this file at its own number.
    Int rank, ranks, timeout_microseconds;
};

struct ReduceCall {
    Group group;
    Byte* data;
    Int count;
    Number dtype;
};

struct GatherCall {
    Group group;
    const Byte* part;
    Byte* out;
    Int rows;
    const Int* row_bytes;  // Of each rank's part.
};

struct MessageCall {
    Group group;
    Byte* data;
    Int bytes, peer;
};

Int exchange_bytes(Int ranks);
void join_group(const Group& group);
void all_reduce(const ReduceCall& call, const Kernels& kernels);
void all_gather(const GatherCall& call);
void send_message(const MessageCall& call);
void receive_message(const MessageCall& call);
