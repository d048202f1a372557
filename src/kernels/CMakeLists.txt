target_sources(colligo_core PRIVATE accumulation.cpp custom.cpp reduce.cpp targets.cpp)

# Only Highway's headers. Its library would add just the processor check, and calibrates a timer for milliseconds
# in every process that loads it.
target_include_directories(colligo_core SYSTEM PRIVATE $<TARGET_PROPERTY:hwy::hwy,INTERFACE_INCLUDE_DIRECTORIES>)

# Highway includes this file again for each instruction set.
set_source_files_properties(targets.cpp TARGET_DIRECTORY colligo_core PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
