"""Reads mail, as MIME or as Outlook saves it: the main headers, every part and every attachment."""

import binascii
import codecs
import email
import email.policy
import mimetypes
import re
from collections.abc import Iterable, Iterator
from email.message import Message
from typing import Any

import oxmsg

from formwork.server.documents.content import Content, DocumentError
from formwork.server.documents.context import Context, attached
from formwork.server.documents.html import read_html
from formwork.server.documents.text import decode

_HEADERS = ("From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject")
_SIGNATURES = {f"application/{prefix}{name}-signature" for prefix in ("", "x-") for name in ("pkcs7", "pgp")}
_ENCRYPTED = "It is encrypted, or signed in a form that hides its text."
# The properties of [MS-OXPROPS] that python-oxmsg has no names for.
_RECIPIENT_TYPE, _RTF_BODY, _CONTENT_ID, _DISPLAY_NAME = 0x0C15, 0x1009, 0x3712, 0x3001


def read_eml(data: bytes, context: Context) -> Content:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = decode(data).encode()
    data = data.removeprefix(codecs.BOM_UTF8).lstrip()
    # Where lines end with a lone CR, the parser would stop at the first soft line break.
    lines = data if b"\n" in data else data.replace(b"\r", b"\n")
    return _message(email.message_from_bytes(lines, policy=email.policy.default), context)


def _message(message: Message, context: Context) -> Content:
    headers = [(name, _header(message, name)) for name in _HEADERS]
    return Content.joined([_heading(headers), _part(message, context)])


def _header(message: Message, name: str) -> str:
    """Returns a mail's header as written, since address and date parsers drop what they can't read."""
    values = [value for key, value in message.raw_items() if key.lower() == name.lower()]
    unfolded = (" ".join(decode(value.encode(errors="surrogateescape")).split()) for value in values)
    return ", ".join(str(email.policy.default.header_factory("Subject", value)) for value in unfolded)


def _heading(headers: Iterable[tuple[str, Any]]) -> Content:
    return Content("\n".join(f"{name}: {value}" for name, value in headers if value))


def _part(part: Message, context: Context) -> Content:
    kind, name = part.get_content_type(), part.get_filename()
    if kind == "multipart/encrypted" or kind.endswith("pkcs7-mime"):
        return Content(missing=[_ENCRYPTED])
    if kind in _SIGNATURES:
        return Content()
    if part.is_multipart():
        return _container(part, context)
    data = _payload(part)
    is_inline = part.get_content_disposition() != "attachment"
    if kind.startswith("image/") and is_inline and (part["Content-ID"] or not name):
        return context.pictures.read_embedded(data, f"The picture {name or 'in its text'}")
    is_text = kind.startswith(("text/", "multipart/"))
    if is_text and (not name or (part.get_content_charset() and _is_plain(kind, name))):
        try:
            text = decode(data, part.get_content_charset())
            content = read_html(text, context) if kind == "text/html" else Content(text.strip())
        except DocumentError as error:
            content = Content(missing=[f"A part of its text was not read: {error}"])
        return attached(name, content) if name else content
    return context.attachment(name or f"unnamed{mimetypes.guess_extension(kind) or ''}", data)


def _payload(part: Message) -> bytes:
    """Decodes a mail part, without the spaces that may pad quoted-printable lines (RFC 2045)."""
    is_quoted = str(part["Content-Transfer-Encoding"]).strip().lower() == "quoted-printable"
    if is_quoted:
        del part["Content-Transfer-Encoding"]
    data: Any = part.get_payload(decode=True) or b""
    return binascii.a2b_qp(re.sub(rb"=[ \t]+(?=\r?\n)", b"=", data)) if is_quoted else data


def _is_plain(kind: str, name: str) -> bool:
    """Whether an attachment is the text that its type says, and so has the charset that it declares."""
    return mimetypes.guess_type(name)[0] in (kind, None) or name.lower().endswith(".csv")


def _container(part: Message, context: Context) -> Content:
    children: Any = part.get_payload()
    kind = part.get_content_type()
    if kind in ("message/rfc822", "message/global"):
        try:
            with context.nested():
                inner = Content.joined(_message(child, context) for child in children)
        except DocumentError as error:
            inner = Content(missing=[str(error)])
        return attached(part.get_filename() or "message.eml", inner)
    if kind.startswith("message/"):
        return Content("\n".join(child.as_string().strip() for child in children))
    contents = [_part(child, context) for child in children]
    return Content.joined(_alternatives(children, contents) if kind == "multipart/alternative" else contents)


def _alternatives(parts: list[Message], contents: list[Content]) -> Iterator[Content]:
    """Picks the parts to read of a multipart/alternative mail: the last version with text, and any others.

    The others are parts that have files or no text, or that are neither plain text nor HTML.
    """
    is_version = [part.is_multipart() or part.get_content_subtype() in ("plain", "html") for part in parts]
    shown = max((at for at, each in enumerate(contents) if is_version[at] and each.text), default=None)
    for index, (part, content) in enumerate(zip(parts, contents, strict=True)):
        has_files = any(inner.get_filename() for inner in part.walk())
        if index == shown or has_files or not is_version[index] or not content.text:
            yield content


def read_msg(data: bytes, context: Context) -> Content:
    message = oxmsg.Message.load(data)
    recipients: dict[int | None, list[str]] = {1: [], 2: [], 3: []}
    for each in message.recipients:
        address = (
            each.email_address if each.name == each.email_address else f"{each.name} <{each.email_address}>"
        )
        recipients.get(each.properties.int_prop_value(_RECIPIENT_TYPE), recipients[1]).append(address)
    to, cc, bcc = (", ".join(addresses) for addresses in recipients.values())
    values = message.sender, to, cc, bcc, None, message.sent_date, message.subject
    sections = [_heading(zip(_HEADERS, values, strict=True))]
    if message.html_body:
        sections.append(read_html(message.html_body, context))
    elif message.body:
        sections.append(Content(message.body.replace("\r\n", "\n").strip("\0 \n")))
    elif message.properties.binary_prop_value(_RTF_BODY):
        sections.append(Content(missing=["Its body is only in RTF, which was not read. Save it as .eml."]))
    return Content.joined([*sections, *(_msg_attachment(each, context) for each in message.attachments)])


def _msg_attachment(attachment: Any, context: Context) -> Content:
    name = attachment.file_name or attachment.properties.str_prop_value(_DISPLAY_NAME) or "unnamed"
    data, kind = attachment.file_bytes, attachment.mime_type
    if data is None:
        return attached(name, Content(missing=["It is an Outlook item or a link. Save it as a file."]))
    if kind == "multipart/signed":
        return _part(email.message_from_bytes(data, policy=email.policy.default), context)
    if kind.endswith("pkcs7-mime"):
        return Content(missing=[_ENCRYPTED])
    if kind.startswith("image/") and attachment.properties.str_prop_value(_CONTENT_ID):
        return context.pictures.read_embedded(data, f"The picture {name}")
    return context.attachment(name, data)
