# What a wheel holds beyond the ordinary install, whose prefix is the package's folder.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/bindings/torch/ DESTINATION torch/src
        FILES_MATCHING PATTERN *.cpp PATTERN *.hpp)
