# Joins the files of a log's page into one string literal, which the library writes out.
block()
  set(folder ${PROJECT_SOURCE_DIR}/src/finegrad/track/show)
  file(GLOB files ${folder}/page/*)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})

  set(script "")
  foreach(name data tables charts main)
    file(READ ${folder}/page/${name}.js part)
    string(APPEND script "${part}")
  endforeach()
  file(READ ${folder}/page/style.css style)
  file(READ ${folder}/page/page.html page)
  string(CONFIGURE "${page}" page @ONLY)
  file(CONFIGURE OUTPUT generated/track_page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
  set_source_files_properties(${folder}/page.cpp
    PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)
endblock()
