import signal

import pytest

from npu_runtime import InvalidRequestError
from npu_runtime.chat.template import ChatTemplate
from npu_runtime.gateway.time_limit import time_limit


def test_a_template_that_takes_quadratic_time_is_interrupted():
    template = ChatTemplate("{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}", {})
    with pytest.raises(InvalidRequestError, match="send fewer messages"), time_limit(0.02):
        template.render({"messages": [{}] * 100_000})


def test_the_limit_ends_with_its_request():
    with time_limit(100):
        pass
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
