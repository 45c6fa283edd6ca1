#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char message[LONGEST_MESSAGE];

void pyllm_set_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
}

const char *pyllm_last_error(void) { return message; }
