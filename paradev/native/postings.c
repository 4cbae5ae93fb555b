/* The queues of a post's pending receives. collectives/postings.py says what they are for.
 *
 * `posted` has them by name and then by peer, which is None for any source. Each is an ordered dict
 * from a receive to its serial, since a plain one takes ever longer to find its first key as the keys
 * before it go. No dict inside it is empty.
 */
#include "post.h"

/* Gives the dict under this key, which it adds if there is none. */
static PyObject *branch(PyObject *dict, PyObject *key, PyObject *(*make)(void)) {
    PyObject *found = Py_XNewRef(PyDict_GetItem(dict, key));
    if (!found && (found = make()) && PyDict_SetItem(dict, key, found)) Py_CLEAR(found);
    return found;
}

static int prune(PyObject *dict, PyObject *key) {
    PyObject *found = PyDict_GetItem(dict, key);
    return found && !PyDict_GET_SIZE(found) ? PyDict_DelItem(dict, key) : 0;
}

PyObject *enqueue_receive(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    Post *post = (Post *)object;
    if (count != 4) return PyErr_Format(PyExc_TypeError, "enqueue(name, peer, receive, serial)");
    take_lock(post->lock);
    PyObject *queues = branch(post->posted, args[0], PyDict_New), *queue = queues ? branch(queues, args[1], PyODict_New) : NULL;
    bool failed = !queue || PyODict_SetItem(queue, args[2], args[3]);
    Py_XDECREF(queues);
    Py_XDECREF(queue);
    release_lock(post->lock);
    return failed ? NULL : Py_NewRef(Py_None);
}

PyObject *dequeue_receive(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    Post *post = (Post *)object;
    if (count != 3) return PyErr_Format(PyExc_TypeError, "dequeue(name, peer, receive)");
    take_lock(post->lock);
    PyObject *queues = PyDict_GetItem(post->posted, args[0]), *queue = queues ? PyDict_GetItem(queues, args[1]) : NULL;
    bool failed = queue && PyDict_GetItem(queue, args[2]) &&
                  (PyODict_DelItem(queue, args[2]) || prune(queues, args[1]) || prune(post->posted, args[0]));
    release_lock(post->lock);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* Makes the head of a queue the `first`, if its serial is lower. */
static void consider(PyObject *queue, PyObject **first, long long *serial) {
    if (!Py_XNewRef(queue)) return; /* An allocation may run finalisers, and so other threads. */
    PyObject *keys = PyObject_GetIter(queue), *head = keys ? PyIter_Next(keys) : NULL;
    long long found = head ? PyLong_AsLongLong(PyDict_GetItem(queue, head)) : *serial;
    if (found < *serial) {
        *serial = found;
        Py_SETREF(*first, Py_NewRef(head));
    }
    Py_XDECREF(head);
    Py_XDECREF(keys);
    Py_DECREF(queue);
}

PyObject *first_rival(const Post *post, PyObject *peer, PyObject *name, long long serial) {
    PyObject *queues = Py_XNewRef(PyDict_GetItem(post->posted, name)), *first = Py_NewRef(Py_None), *queue;
    if (!queues) return first;
    if (peer == Py_None) {
        for (Py_ssize_t at = 0; PyDict_Next(queues, &at, NULL, &queue);) consider(queue, &first, &serial);
    } else {
        consider(PyDict_GetItem(queues, peer), &first, &serial);
        consider(PyDict_GetItem(queues, Py_None), &first, &serial);
    }
    Py_DECREF(queues);
    if (PyErr_Occurred()) Py_CLEAR(first);
    return first;
}

PyObject *find_rival(PyObject *object, PyObject *args) {
    PyObject *peer, *name;
    long long serial;
    return PyArg_ParseTuple(args, "OOL", &peer, &name, &serial) ? first_rival((Post *)object, peer, name, serial) : NULL;
}
