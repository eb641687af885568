"""Small PDF and Word files, and a ChatGPT export."""

import zipfile


def write_pdf(path, pages):
    """Each page is a list of lines."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for lines in pages:
        text = "BT /F 10 Tf 14 TL 40 780 Td " + " ".join(f"({line}) '" for line in lines) + " ET"
        page = "/Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Resources<</Font<</F 3 0 R>>>>"
        objects.append(f"<< {page} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(text)} >>\nstream\n{text}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer << /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n"
    path.write_bytes((body + table + end).encode("cp1252"))
    return path


def long_report(path):
    pages = [
        [f"Routine entry {n}.{i} about weather and supplies." for i in range(12)] for n in range(30)
    ]
    pages[16][5] = "The lighthouse keeper is called Marisol."
    return write_pdf(path, pages)


def write_docx(path, body):
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "word/document.xml",
            f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>',
        )
    return path


def chatgpt_export():
    """One question that was edited, and one reply that was regenerated after a tool call."""
    nodes = {"root": {"id": "root", "parent": None, "message": None, "children": []}}

    def add(key, parent, role, content, **more):
        content = (
            {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
        )
        message = {"author": {"role": role}, "content": content, "create_time": 1.7e9, **more}
        nodes[key] = {"id": key, "parent": parent, "message": message, "children": []}
        nodes[parent]["children"].append(key)

    picture = [{"content_type": "image_asset_pointer"}, "What is this?"]
    add("s", "root", "system", "", metadata={"is_visually_hidden_from_conversation": True})
    add("q1", "s", "user", {"content_type": "multimodal_text", "parts": picture})
    add("a1", "q1", "assistant", "A parrot.", metadata={"model_slug": "gpt-4o"})
    add("q2", "s", "user", "鹦鹉吃什么？")
    add("a2", "q2", "assistant", "Seeds.")
    add(
        "think", "q2", "assistant", {"content_type": "thoughts", "thoughts": [{"content": "Look."}]}
    )
    add("call", "think", "assistant", {"content_type": "code", "text": "search()"}, recipient="web")
    add("tool", "call", "tool", "results")
    add("a3", "tool", "assistant", "Nectar.\ue200cite\ue202turn0\ue201")
    nodes = dict(reversed(nodes.items()))
    return [
        {
            "title": "Parrots",
            "id": "c1",
            "create_time": 1.7e9,
            "mapping": nodes,
            "current_node": "a2",
        }
    ]
