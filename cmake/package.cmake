# `cpack` in the build folder makes one .deb, for Debian 12.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The cqpoll project")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libstdc++6 (>= 12), libboost-json1.81.0, libgflags-dev, libgoogle-glog-dev, libibverbs-dev, pkg-config")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libboost1.81-dev, libprotobuf-dev, libthrift-dev")
include(CPack)
