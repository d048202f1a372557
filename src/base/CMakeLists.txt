target_sources(colligo_core PRIVATE blame.cpp descriptor.cpp names.cpp process.cpp settings.cpp wait.cpp)
set_source_files_properties(names.cpp TARGET_DIRECTORY colligo_core
                            PROPERTIES COMPILE_DEFINITIONS COLLIGO_VERSION="${PROJECT_VERSION}")
