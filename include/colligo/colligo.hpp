// Colligo: collective communication for C++. This is the one header that a program needs.
#pragma once

#include <colligo/array.hpp>
#include <colligo/buffer.hpp>
#include <colligo/call.hpp>
#include <colligo/device.hpp>
#include <colligo/error.hpp>
#include <colligo/group.hpp>
#include <colligo/reduction.hpp>
#include <colligo/scan.hpp>
#include <colligo/store.hpp>
#include <colligo/work.hpp>
