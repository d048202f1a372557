# What a wheel holds beyond the ordinary install, whose prefix is the package's folder.
install(TARGETS colligo_python LIBRARY DESTINATION .)

# A wheel cannot hold links, so each library has just the one name by which it is loaded.
set_property(TARGET colligo PROPERTY VERSION)
set_property(TARGET colligo PROPERTY SOVERSION)
get_target_property(fmt_type fmt::fmt TYPE)
if(fmt_type STREQUAL SHARED_LIBRARY)
  install(FILES $<TARGET_FILE:fmt::fmt> DESTINATION lib RENAME $<TARGET_SONAME_FILE_NAME:fmt::fmt>)
endif()

set_target_properties(colligo PROPERTIES INSTALL_RPATH $ORIGIN)
set_target_properties(colligo_command PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
set_target_properties(colligo_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)

# The plugins lie one folder below the libraries, and some of them use fmt.
get_directory_property(plugins DIRECTORY ${PROJECT_SOURCE_DIR}/plugins BUILDSYSTEM_TARGETS)
list(FILTER plugins INCLUDE REGEX ^plugin_)
set_property(TARGET ${plugins} APPEND PROPERTY INSTALL_RPATH $ORIGIN/..)

if(COLLIGO_MANYLINUX)
  include(manylinux.cmake)
elseif(fmt_type STREQUAL SHARED_LIBRARY)
  # Where Debian and its derivatives keep the licence.
  install(FILES /usr/share/doc/libfmt-dev/copyright DESTINATION licenses/fmt OPTIONAL)
endif()
