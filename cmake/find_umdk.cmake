# Makes the target umdk::urma from an installed UMDK, or stops. URMA_ROOT may name its prefix.
include(CheckCXXSourceCompiles)

find_path(URMA_INCLUDE_DIR urma_api.h HINTS ${URMA_ROOT} ENV URMA_ROOT PATH_SUFFIXES include/ub/umdk/urma ub/umdk/urma include)
find_library(URMA_LIBRARY urma HINTS ${URMA_ROOT} ENV URMA_ROOT PATH_SUFFIXES lib64 lib)
set(cqpoll_urma_remedy "Install UMDK 26.06 or later (umdk-urma-devel on openEuler), name its prefix with -DURMA_ROOT=DIR, \
or build against the mock with -DURMA_USE_MOCK=ON.")
if(NOT URMA_INCLUDE_DIR OR NOT URMA_LIBRARY)
  message(FATAL_ERROR "URMA needs urma_api.h and liburma, and they were not both found. ${cqpoll_urma_remedy}")
endif()

if(NOT TARGET umdk::urma)
  add_library(umdk::urma UNKNOWN IMPORTED)
  set_target_properties(umdk::urma PROPERTIES
    IMPORTED_LOCATION ${URMA_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${URMA_INCLUDE_DIR})
endif()

# Nothing in UMDK tells its version, but earlier ones lack this function, and lay out the device's attributes otherwise.
function(cqpoll_check_umdk)
  set(CMAKE_REQUIRED_LIBRARIES umdk::urma)
  set(CMAKE_REQUIRED_QUIET ON)
  unset(CQPOLL_UMDK_IS_RECENT CACHE)
  check_cxx_source_compiles("#include <urma_api.h>\nint main() { return urma_get_rjetty(0, 0, 0); }" CQPOLL_UMDK_IS_RECENT)
endfunction()
cqpoll_check_umdk()
if(NOT CQPOLL_UMDK_IS_RECENT)
  message(FATAL_ERROR "The UMDK of ${URMA_INCLUDE_DIR} and ${URMA_LIBRARY} is older than 26.06, or does not link. ${cqpoll_urma_remedy}")
endif()
