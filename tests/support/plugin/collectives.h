// XCCL, Paddle's interface to a device's collectives. A message is a file in $MOCK_CCL_DIR, so a
// send never blocks. Ranks that disagree on a size, or wait for each other in vain, are ended.
#pragma once

#include <unistd.h>

#include <random>
#include <string>
#include <vector>

#include "memory.h"
#include "paddle/phi/common/bfloat16.h"

namespace mock {

using Bytes = std::vector<char>;

constexpr int PATIENCE_SECONDS = 300;
constexpr size_t ID_LENGTH = 16;
constexpr size_t WIDTH[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 8, 16};  // by C_DataType

class Communicator {
 public:
  const size_t rank, ranks;

  Communicator(std::string id, size_t rank, size_t ranks)
      : rank(rank), ranks(ranks), id_(id), sent_(ranks), received_(ranks) {}

  void send(const void* data, size_t size, size_t to) {
    std::string name = path(rank, to, sent_[to]++), draft = name + ".draft";
    FILE* file = fopen(draft.c_str(), "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file)) die("cannot write a message");
    rename(draft.c_str(), name.c_str());
  }

  void receive(void* data, size_t size, size_t from) {
    std::string name = path(from, rank, received_[from]++);
    FILE* file;
    time_t start = time(nullptr);
    for (int pause = 100; !(file = fopen(name.c_str(), "rb")); pause = std::min(2 * pause, 5000)) {
      if (time(nullptr) - start > PATIENCE_SECONDS) die("waited in vain for another rank");
      usleep(pause);
    }
    if (fread(data, 1, size, file) != size || fgetc(file) != EOF) die("the ranks' sizes differ");
    fclose(file);
    unlink(name.c_str());
  }

  // Every rank's bytes at a device pointer, in the order of the ranks. Each collective is one of these.
  Bytes gather(const void* data, size_t size) {
    ++mock_collectives;
    Bytes all(size * ranks);
    for (size_t peer = 0; peer < ranks; ++peer) send(size ? untagged(data) : data, size, peer);
    for (size_t peer = 0; peer < ranks; ++peer) receive(all.data() + peer * size, size, peer);
    return all;
  }

 private:
  std::string path(size_t from, size_t to, size_t number) const {
    const char* folder = getenv("MOCK_CCL_DIR");
    if (!folder) die("MOCK_CCL_DIR is not set");
    using std::to_string;
    return folder + ("/" + id_) + "." + to_string(from) + "." + to_string(to) + "." + to_string(number);
  }

  std::string id_;
  std::vector<size_t> sent_, received_;  // the number of messages so far, by peer
};

Communicator& of(C_CCLComm handle) { return *(Communicator*)handle; }

// Reduces the ranks' parts of `all` into the first, rounding to T at each step as NCCL does.
template <class T>
void fold(Bytes& all, size_t ranks, C_CCLReduceOp op) {
  T* values = (T*)all.data();
  size_t count = all.size() / sizeof(T) / ranks;
  for (size_t i = 0; i < count; ++i) {
    T& total = values[i];
    for (size_t rank = 1; rank < ranks; ++rank) {
      T term = values[rank * count + i];
      switch (op) {
        case MAX: total = std::max(total, term); break;
        case MIN: total = std::min(total, term); break;
        case PRODUCT: total = T(total * term); break;
        default: total = T(total + term);
      }
    }
    if (op == AVG) total = T(total / T(ranks));
  }
}

// Reduces `count` entries over the ranks, and keeps `kept` of them from `first` on.
C_Status reduce_part(void* in, void* out, size_t count, size_t first, size_t kept, C_DataType type,
                     C_CCLReduceOp op, Communicator& comm) {
  Bytes all = comm.gather(in, count * WIDTH[type]);
  switch (type) {
    case FLOAT64: fold<double>(all, comm.ranks, op); break;
    case FLOAT32: fold<float>(all, comm.ranks, op); break;
    case FLOAT16: fold<_Float16>(all, comm.ranks, op); break;
    case BFLOAT16: fold<phi::dtype::bfloat16>(all, comm.ranks, op); break;
    case INT64: fold<int64_t>(all, comm.ranks, op); break;
    case INT32: fold<int32_t>(all, comm.ranks, op); break;
    case UINT8:
    case BOOL: fold<uint8_t>(all, comm.ranks, op); break;
    default: return C_ERROR;
  }
  return store(out, all.data() + first * WIDTH[type], kept * WIDTH[type]);
}

C_Status all_reduce(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op,
                    C_CCLComm comm, C_Stream) {
  return reduce_part(in, out, count, 0, count, type, op, of(comm));
}

C_Status reduce(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, size_t root,
                C_CCLComm comm, C_Stream) {
  return reduce_part(in, out, count, 0, of(comm).rank == root ? count : 0, type, op, of(comm));
}

C_Status reduce_scatter(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op,
                        C_CCLComm handle, C_Stream) {
  Communicator& comm = of(handle);
  return reduce_part(in, out, count * comm.ranks, count * comm.rank, count, type, op, comm);
}

C_Status all_gather(void* in, void* out, size_t count, C_DataType type, C_CCLComm comm, C_Stream) {
  Bytes all = of(comm).gather(in, count * WIDTH[type]);
  return store(out, all.data(), all.size());
}

C_Status broadcast(void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm, C_Stream) {
  size_t size = count * WIDTH[type];
  return store(data, of(comm).gather(data, size).data() + root * size, size);
}

C_Status send(void* data, size_t count, C_DataType type, size_t to, C_CCLComm comm, C_Stream) {
  of(comm).send(untagged(data), count * WIDTH[type], to);
  return C_SUCCESS;
}

C_Status receive(void* data, size_t count, C_DataType type, size_t from, C_CCLComm comm, C_Stream) {
  of(comm).receive(untagged(data), count * WIDTH[type], from);
  return C_SUCCESS;
}

void add_collectives(C_DeviceInterface& device) {
  device.xccl_get_unique_id_size = [](size_t* size) {
    *size = ID_LENGTH;
    return C_SUCCESS;
  };
  device.xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device random;
    for (size_t i = 0; i < id->sz; ++i) ((char*)id->data)[i] = 'a' + random() % 26;
    return C_SUCCESS;
  };
  device.xccl_comm_init_rank = [](size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
    *comm = (C_CCLComm) new Communicator({(char*)id->data, id->sz}, rank, ranks);
    return C_SUCCESS;
  };
  device.xccl_all_reduce = all_reduce;
  device.xccl_reduce = reduce;
  device.xccl_reduce_scatter = reduce_scatter;
  device.xccl_all_gather = all_gather;
  device.xccl_broadcast = broadcast;
  device.xccl_send = send;
  device.xccl_recv = receive;
}

}  // namespace mock
