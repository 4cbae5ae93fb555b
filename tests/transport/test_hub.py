"""What a hub promises its listeners, shown on a hub that is alone."""

from paradev.transport.hub import Hub
from paradev.transport.mailbox import Undelivered


def test_the_first_listener_gets_what_came_before_it_in_order():
    hub, heard = Hub(), []
    for word in "first", "second":
        hub.send(0, 0, word)
    assert hub.listen(lambda peer, message, body: heard.append(message)) == 0
    assert heard == ["first", "second"]


def test_a_listener_that_raises_hears_of_it_and_the_sender_does_not():
    hub, heard = Hub(), []

    def listener(peer, message, body):
        heard.append(message)
        if not isinstance(message, Undelivered):
            raise KeyError("no room")

    hub.send(0, hub.listen(listener), "hello")
    assert "no room" in heard[1].status.message


def test_a_listener_that_always_raises_is_logged_once(caplog):
    hub = Hub()
    hub.send(0, hub.listen(lambda peer, message, body: 1 / 0), "hello")
    assert caplog.messages == ["paradev could not handle a message"]


def test_no_service_is_asked_after_the_farewell():
    hub, heard = Hub(), []
    hub.services[str] = lambda peer, message, body: heard.append(message)
    hub.ask_service(0, "before")
    hub.say_farewell(failed=False)
    hub.ask_service(0, "after")
    assert (heard, hub.is_safe_to_finalise) == (["before"], True)
