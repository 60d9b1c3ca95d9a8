# What Ubuntu 22.04 and RHEL 9 have, whichever is older. They have rdma-core 39 or later, but conda-forge has nothing
# between 28 and 53.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_linux-64=11.2
  - sysroot_linux-64=2.34
  - cmake=3.22
  - ninja
  - pkg-config
  - rdma-core=53
  - boost-cpp=1.74
  - glog=0.4
  - gflags=2.2
  - libhwloc=2.4
  - gtest=1.11
  - gmock=1.11 # GoogleTest's CMake package names its files
