# What the portable wheel holds beyond any other. tools/build_wheel.py sets these variables:
#   COLLIGO_NOTICES   a folder with the licences of all that the wheel bundles
#   COLLIGO_TORCHES   a folder for each release of torch, with its headers in include/
install(DIRECTORY ${COLLIGO_NOTICES}/ DESTINATION licenses)

find_package(OpenSSL 3 REQUIRED)
add_library(private_openssl OBJECT src/private_openssl.cpp)
target_link_libraries(private_openssl PUBLIC OpenSSL::Crypto)
target_link_libraries(colligo PRIVATE private_openssl)
target_link_libraries(colligo_command PRIVATE private_openssl)

# UCX comes from the environment's prefix or the system, and not from where its headers were.
set_property(TARGET plugin_ucx PROPERTY INSTALL_RPATH $ORIGIN/.. $ORIGIN/../../../../..)

# An adapter is linked to empty libraries with the names of torch's. It then takes from torch only what the C++ runtime
# lacks, and so fits every build of its release, whether for the CPU or for any GPU.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
foreach(library torch_cpu c10)
  add_library(empty_${library} SHARED EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  set_target_properties(empty_${library} PROPERTIES OUTPUT_NAME ${library} LIBRARY_OUTPUT_DIRECTORY empty)
endforeach()

foreach(torch IN LISTS COLLIGO_TORCHES)
  cmake_path(GET torch FILENAME release)
  set(adapter adapter_${release})
  add_library(${adapter} MODULE ${PROJECT_SOURCE_DIR}/bindings/torch/python.cpp)
  target_include_directories(${adapter} SYSTEM PRIVATE ${torch}/include ${torch}/include/torch/csrc/api/include)
  target_compile_options(${adapter} PRIVATE -O1) # As in colligo/torch/_build.py.
  target_link_libraries(${adapter} PRIVATE colligo empty_torch_cpu empty_c10 Python::Module Threads::Threads
                                           ${CMAKE_DL_LIBS})
  target_link_options(${adapter} PRIVATE LINKER:--no-as-needed)
  set_target_properties(${adapter} PROPERTIES PREFIX "" OUTPUT_NAME colligo_torch_adapter
                                              LIBRARY_OUTPUT_DIRECTORY ${release} INSTALL_RPATH $ORIGIN/../../../lib)
  install(TARGETS ${adapter} LIBRARY DESTINATION torch/prebuilt/${release})
endforeach()
