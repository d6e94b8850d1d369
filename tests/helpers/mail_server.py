"""A real SMTP server on loopback, which can be told to refuse."""

import email
import email.policy
import socket
from contextlib import contextmanager

from aiosmtpd.controller import Controller


class Inbox:
    """`refusing` maps an address to the step at which it fails: RCPT, DATA, or a HANGUP after taking the mail."""

    def __init__(self):
        self.mails, self.recipients, self.refusing = [], [], {}

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.refusing.get(address) == "RCPT":
            return "450 try later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        step = self.refusing.get(envelope.rcpt_tos[0])
        if step == "DATA":
            return "554 not now"
        self.recipients += envelope.rcpt_tos
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        if step == "HANGUP":
            server.transport.abort()
        return "250 OK"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def mail_server(**options):
    inbox = Inbox()
    inbox.port = free_port()
    controller = Controller(inbox, "127.0.0.1", inbox.port, server_hostname="localhost", **options)
    controller.start()
    try:
        yield inbox
    finally:
        controller.stop()


def notify_settings(folder, monkeypatch, port, more=""):
    path = folder / "config.toml"
    server = f'smtp_host = "127.0.0.1"\nsmtp_port = {port}'
    path.write_text(f'[notify]\nsender = "hpc@example.org"\ndomain = "example.org"\n{server}\n{more}')
    monkeypatch.setenv("FALLOW_CONFIG", str(path))
