# The newest of everything, so no version is given. The C library is the oldest that cqpoll supports, because the
# programs must run on the host's.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gcc
  - gxx
  - clangxx
  - sysroot_linux-64=2.34
  - cmake
  - ninja
  - pkg-config
  - rdma-core
  - libboost-devel
  - glog
  - gflags
  - libhwloc
  - libxml2-devel # hwloc.pc names it
  - libprotobuf
  - libthrift
  - thrift-compiler
  - libgrpc
  - grpcurl
  - prometheus-cpp
  - gtest
  - openssl
  - zlib
  - ucx
  - libfabric
