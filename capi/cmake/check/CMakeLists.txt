# A user's project, which capi/check builds against an installed picache.
cmake_minimum_required(VERSION 3.19)
project(quickstart C)

find_package(picache REQUIRED)
find_package(picache ${picache_VERSION} EXACT CONFIG REQUIRED)

set(kinds static picache)
if(TARGET picache::shared)
  list(APPEND kinds shared)
endif()
foreach(kind IN LISTS kinds)
  add_executable(${kind} ../../examples/quickstart.c)
  target_link_libraries(${kind} PRIVATE picache::${kind})
endforeach()

add_executable(maths ../../tests/c/maths.c)
target_link_libraries(maths PRIVATE picache::static)

set(version ${picache_VERSION})
set(directory "${picache_DIR}")
math(EXPR next_patch "${picache_VERSION_PATCH} + 1")
set(newer ${picache_VERSION_MAJOR}.${picache_VERSION_MINOR}.${next_patch})

function(expect expected request)
  # Another installation must not answer. A refusal clears picache_DIR, so it is put back.
  find_package(picache ${request} ${ARGN} QUIET PATHS "${directory}" NO_DEFAULT_PATH)
  set(picache_DIR "${directory}" CACHE PATH "" FORCE)
  if(NOT picache_FOUND EQUAL expected)
    message(SEND_ERROR "picache_FOUND is ${picache_FOUND} for ${request} ${ARGN}")
  endif()
endfunction()

expect(1 0.0.1)
expect(1 ${version})
expect(1 0.0.1...${version})
expect(0 ${newer})
expect(0 999)
expect(0 0.0.1 EXACT)
expect(0 0.0.1...0.0.2)
expect(0 0.0.1...<${version})

function(expect_other_pointers_refused)
  math(EXPR CMAKE_SIZEOF_VOID_P "${CMAKE_SIZEOF_VOID_P} / 2")
  expect(0 ${version})
endfunction()
expect_other_pointers_refused()
