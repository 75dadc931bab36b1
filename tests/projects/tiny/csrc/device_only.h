#pragma once
#define WAVE MARK(20)
