include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/colligo)
install(TARGETS colligo EXPORT colligo)
install(DIRECTORY include/colligo TYPE INCLUDE)
install(EXPORT colligo NAMESPACE colligo:: FILE colligo-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(colligo-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/colligo-config-version.cmake DESTINATION ${package_dir})

# Paths relative to the .pc file itself keep the installed tree movable.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/colligo.pc.in colligo.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/colligo.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
