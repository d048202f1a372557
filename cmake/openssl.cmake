# Builds static libraries from the OpenSSL sources in `openssl_SOURCE_DIR`, which have no CMake project.
include(ExternalProject)
find_program(COLLIGO_PERL perl)
find_program(COLLIGO_MAKE NAMES gmake make)
if(NOT COLLIGO_PERL OR NOT COLLIGO_MAKE)
  message(FATAL_ERROR "Colligo needs OpenSSL 3. Install its headers (libssl-dev or openssl-devel), or else Perl and "
                      "make, with which it is built here.")
endif()

block()
  set(tree ${PROJECT_BINARY_DIR}/openssl)
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  ExternalProject_Add(openssl SOURCE_DIR ${openssl_SOURCE_DIR} BINARY_DIR ${tree} EXCLUDE_FROM_ALL ON
                      CONFIGURE_COMMAND ${COLLIGO_PERL} <SOURCE_DIR>/Configure no-shared no-module no-tests
                                        no-autoload-config -fPIC -fvisibility=hidden
                      BUILD_COMMAND ${COLLIGO_MAKE} --silent --jobs=${cores} build_libs
                      INSTALL_COMMAND "" BUILD_BYPRODUCTS ${tree}/libssl.a ${tree}/libcrypto.a)

  file(MAKE_DIRECTORY ${tree}/include)
  add_library(OpenSSL::SSL INTERFACE IMPORTED)
  target_include_directories(OpenSSL::SSL INTERFACE ${tree}/include ${openssl_SOURCE_DIR}/include)
  target_link_libraries(OpenSSL::SSL INTERFACE ${tree}/libssl.a ${tree}/libcrypto.a Threads::Threads ${CMAKE_DL_LIBS})
  add_dependencies(OpenSSL::SSL openssl)
endblock()
