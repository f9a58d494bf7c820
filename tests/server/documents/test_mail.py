import email.policy
from email.message import EmailMessage

import pytest

from formwork.server.documents.options import NESTING
from tests.server.documents.files import TABLE, place_of, read, sample


def mail(text="See attached.", **content):
    message = EmailMessage(email.policy.SMTP)
    message["From"], message["Subject"] = "Café Nord <office@nord.example>", "Rechnung für März"
    message.set_content(text, **content)
    return message


def test_outlook_s_mail_has_its_recipients_body_and_attachment():
    content = read("order.msg")
    assert "To: Harbour Cafe <office@harbour-cafe.example>\nCc: Accounts <books@" in content.text
    assert "The order for the café is attached.\n\nAttachment: order.pdf" in content.text
    assert TABLE in content.text and place_of(content, "1,610.51").page == 2 and not content.missing


def test_of_two_versions_one_is_read_with_the_attachment_inside_it():
    """Apple Mail puts attachments inside the HTML version."""
    message = mail()
    message.add_alternative("<p>See <b>attached</b>.</p>", subtype="html")
    message.get_payload()[1].add_attachment(sample("order.pdf"), "application", "pdf", filename="order.pdf")
    text = read("a.eml", message.as_bytes()).text
    assert text.startswith("From: Café Nord <office@nord.example>\nSubject: Rechnung für März\n\n")
    assert text.count("See attached.") == 1 and TABLE in text


def test_text_after_an_attachment_is_read_and_the_unreadable_is_named():
    message = mail()
    message.add_attachment(b"\0\1", "application", "octet-stream", filename="label.bin")
    message.add_attachment("The order number is 9917.", disposition="inline")
    content = read("a.eml", message.as_bytes())
    assert content.text.endswith("The order number is 9917.")
    assert content.missing == ["Attachment label.bin: It is of a kind that can't be read (.bin)."]


@pytest.mark.parametrize("depth", [3, NESTING + 1])
def test_forwarded_mail_is_read_to_the_stated_depth(depth):
    message = mail("The first message.")
    for _ in range(depth):
        inner, message = message, mail("Forwarded.")
        message.add_attachment(inner)
    content = read("a.eml", message.as_bytes())
    assert ("The first message." in content.text) == (not content.missing) == (depth <= NESTING)


@pytest.mark.parametrize(
    ("text", "codec", "label"),
    [
        ("ยอดรวม 45", "cp874", "windows-874"),
        ("סכום 45", "iso8859-8", "iso-8859-8-i"),
        ("合計 45", "iso-2022-jp", "iso-2022-jp"),
    ],
)
def test_a_charset_has_the_names_that_mail_programs_give_it(text, codec, label):
    data = f"Content-Type: text/plain; charset={label}\r\n\r\n".encode() + text.encode(codec)
    assert read("a.eml", data).text == text


def test_encrypted_mail_says_so():
    message = mail(b"0\x82", maintype="application", subtype="pkcs7-mime")
    (missing,) = read("a.eml", message.as_bytes()).missing
    assert "encrypted" in missing


def test_a_soft_line_break_may_be_padded():
    data = b"Content-Transfer-Encoding: Quoted-Printable\r\n\r\nDue: =C2=A3385= \r\n.20"
    assert read("a.eml", data).text == "Due: £385.20"
