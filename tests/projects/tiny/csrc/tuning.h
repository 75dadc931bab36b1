#pragma once
#define TILE MARK(10)
