# The adapter is shipped as source, because it must be compiled against the torch that it will run with.
if(SKBUILD)
  set(destination torch/src)
else()
  set(destination ${CMAKE_INSTALL_DATADIR}/colligo/torch)
endif()
install(DIRECTORY ./ DESTINATION ${destination} FILES_MATCHING PATTERN *.cpp PATTERN *.hpp)

add_library(colligo_torch INTERFACE)
add_library(colligo::torch ALIAS colligo_torch)
set_target_properties(colligo_torch PROPERTIES EXPORT_NAME torch)
target_sources(colligo_torch INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/libtorch.cpp>
                                       $<INSTALL_INTERFACE:${destination}/libtorch.cpp>)
target_link_libraries(colligo_torch INTERFACE colligo ${CMAKE_DL_LIBS})
install(TARGETS colligo_torch EXPORT colligo)
