// The forms of this program, separated by commas. Nothing else tells the targets apart.
const char* TargetForms() { return ATTNFUZZ_FORMS; }
