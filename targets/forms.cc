#include "targets/forms.h"

const char* attnfuzz::TargetForms() { return ATTNFUZZ_FORMS; }
