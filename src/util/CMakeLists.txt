target_sources(colligo_core PRIVATE block_cache.cpp cpu_quota.cpp descriptor.cpp log.cpp metadata.cpp names.cpp
                                    plugins.cpp printable.cpp process.cpp rank_format.cpp settings.cpp spelling.cpp
                                    wait.cpp)
set_source_files_properties(names.cpp TARGET_DIRECTORY colligo_core
                            PROPERTIES COMPILE_DEFINITIONS COLLIGO_VERSION="${PROJECT_VERSION}")

# Plugins share C++ types with the library, so each serves only the version that it was built with.
string(REPLACE "." "_" abi ${PROJECT_VERSION})
set(COLLIGO_PLUGIN_ABI ${abi} CACHE INTERNAL "")
set_source_files_properties(plugins.cpp TARGET_DIRECTORY colligo_core PROPERTIES COMPILE_DEFINITIONS
                            "COLLIGO_LIBDIR=\"${CMAKE_INSTALL_LIBDIR}\";COLLIGO_PLUGIN_ABI=\"${abi}\"")
target_sources(colligo_core PRIVATE threads.cpp)
