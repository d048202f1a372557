# Each plugin becomes colligo/NAME.so beside the library. All but SYCL's declare the vendor's functions themselves
# and open its library at run time, so they build without any toolkit.
add_custom_target(colligo_plugins)
add_dependencies(colligo colligo_plugins)

add_library(colligo_plugin_headers INTERFACE)
target_include_directories(colligo_plugin_headers INTERFACE . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(colligo_plugin_headers INTERFACE COLLIGO_PLUGIN_ENTRY=colligo_plugin_${COLLIGO_PLUGIN_ABI})

function(colligo_plugin name source)
  add_library(plugin_${name} MODULE ${source})
  target_link_libraries(plugin_${name} PRIVATE colligo_plugin_headers Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(plugin_${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
                                                  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/colligo)
  add_dependencies(colligo_plugins plugin_${name})
  install(TARGETS plugin_${name} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/colligo)
endfunction()

colligo_plugin(cuda gpu/cuda.cpp)
colligo_plugin(hip gpu/hip.cpp)

colligo_plugin(nccl vendor/nccl.cpp)
target_compile_definitions(plugin_nccl PRIVATE COLLIGO_LIBRARY="libnccl.so.2")
colligo_plugin(rccl vendor/nccl.cpp)
target_compile_definitions(plugin_rccl PRIVATE COLLIGO_LIBRARY="librccl.so.1")
colligo_plugin(ccl vendor/ccl.cpp)

# In a wheel, the vendors' own wheels come before the system's libraries. Torch, imported later, needs its own NCCL.
if(SKBUILD)
  set(site_packages $ORIGIN/../../..)
  set_target_properties(plugin_nccl PROPERTIES INSTALL_RPATH ${site_packages}/nvidia/nccl/lib)
  set_target_properties(plugin_ccl PROPERTIES INSTALL_RPATH ${site_packages}/../..)
endif()

# SYCL is a C++ API, which cannot be declared by hand. oneAPI's scripts set CMPLR_ROOT; its Python packages install
# under the environment's prefix.
set(sycl_hints ENV CMPLR_ROOT ENV VIRTUAL_ENV ENV CONDA_PREFIX)
find_path(SYCL_INCLUDE_DIR sycl/sycl.hpp HINTS ${sycl_hints} PATH_SUFFIXES include)
find_library(SYCL_LIBRARY sycl HINTS ${sycl_hints} PATH_SUFFIXES lib)
if(SYCL_INCLUDE_DIR AND SYCL_LIBRARY)
  add_library(sycl::sycl INTERFACE IMPORTED GLOBAL)
  target_include_directories(sycl::sycl INTERFACE ${SYCL_INCLUDE_DIR})
  target_compile_definitions(sycl::sycl INTERFACE SYCL_DISABLE_FSYCL_SYCLHPP_WARNING)
  target_link_libraries(sycl::sycl INTERFACE ${SYCL_LIBRARY})
  colligo_plugin(xpu sycl/sycl.cpp)
  target_link_libraries(plugin_xpu PRIVATE sycl::sycl)
  set_target_properties(plugin_xpu PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

add_library(fabric_support OBJECT fabric/progress_thread.cpp ../src/util/descriptor.cpp ../src/util/process.cpp)
target_link_libraries(fabric_support PUBLIC colligo_plugin_headers fmt::fmt)

colligo_plugin(mpi
  "mpi/calls.cpp;mpi/context.cpp;mpi/fabric.cpp;mpi/finalize_barrier.cpp;mpi/libraries.cpp;mpi/transport.cpp")
target_sources(plugin_mpi PRIVATE mpi/pmi.cpp)
target_link_libraries(plugin_mpi PRIVATE fabric_support)
if(SKBUILD) # MPI's own wheels install under the environment's prefix.
  set_target_properties(plugin_mpi PROPERTIES INSTALL_RPATH ${site_packages}/../..)
endif()

# UCX keeps its ABI, so the headers of any version from 1.13 on give a plugin for all of them.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h HINTS ENV UCX_HOME ENV CONDA_PREFIX PATH_SUFFIXES include)
if(UCX_INCLUDE_DIR)
  file(STRINGS ${UCX_INCLUDE_DIR}/ucp/api/ucp_version.h ucx_is_recent REGEX "UCP_API_MINOR +(1[3-9]|[2-9][0-9])")
endif()
if(ucx_is_recent)
  colligo_plugin(ucx "ucx/fabric.cpp;ucx/transport.cpp;ucx/worker.cpp")
  target_include_directories(plugin_ucx SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
  target_link_libraries(plugin_ucx PRIVATE fabric_support)
  if(NOT UCX_INCLUDE_DIR STREQUAL /usr/include)
    set_target_properties(plugin_ucx PROPERTIES BUILD_RPATH ${UCX_INCLUDE_DIR}/../lib
                                                INSTALL_RPATH ${UCX_INCLUDE_DIR}/../lib)
  endif()
endif()
