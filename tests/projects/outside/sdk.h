// A header outside the checkout, as torch's and the SDK's are.
#pragma once
// A number that the tests can find in a binary's bytes, in host or in device code.
#define MARK(n) (0x5EEDA100 + (n))
#define SDK_VALUE MARK(40)
