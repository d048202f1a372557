target_sources(colligo_core PRIVATE descriptor.cpp names.cpp process.cpp settings.cpp)
set_source_files_properties(names.cpp TARGET_DIRECTORY colligo_core
                            PROPERTIES COMPILE_DEFINITIONS COLLIGO_VERSION="${PROJECT_VERSION}")
