import shutil

import pytest
from diagnostics.browser import start_browser


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not on PATH")
    with start_browser(tmp_path_factory.mktemp("profile")) as driver:
        driver.get("about:blank")
        driver.get_log("browser")  # Its start page is no concern of ours.
        yield driver
