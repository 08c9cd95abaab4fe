"""What a client offers a registry."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Login:
    """A user name and password, or an OAuth2 refresh token (`secret` with no `username`). Never printed."""

    username: str = field(default="", repr=False)
    secret: str = field(default="", repr=False)

    def __bool__(self) -> bool:
        return bool(self.username or self.secret)


ANONYMOUS = Login()
