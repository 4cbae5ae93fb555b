/* Sizes up a checkpoint's header without parsing it, which could take gigabytes.
 *
 * The header is JSON, and some of its strings hold JSON again. Only a string of that second level
 * is mere text. */
#include <Python.h>
#include <stdbool.h>

PyObject *count_punctuation(PyObject *module, PyObject *argument) {
    Py_buffer text;
    if (PyObject_GetBuffer(argument, &text, PyBUF_SIMPLE)) return NULL;
    bool in_string = false, in_text = false, is_escaped = false;
    Py_ssize_t count = 0;
    for (const char *at = text.buf, *end = at + text.len; at < end; at++) {
        if (*at == '"') {
            in_string = !in_string, in_text = is_escaped = false;
            continue;
        }
        if (*at == '\\' && in_string && ++at == end) break;
        if (is_escaped)
            is_escaped = false;
        else if (*at == '"')
            in_text = !in_text;
        else if (in_text)
            is_escaped = *at == '\\';
        else
            count += *at == ',' || *at == '[' || *at == '{';
    }
    PyBuffer_Release(&text);
    return PyLong_FromSsize_t(count);
}
