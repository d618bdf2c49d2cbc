"""Serves an exported text classifier. Usage: python serve.py FOLDER [PORT]"""

import json
import runpy
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def serve(folder, port=8000):
    model = runpy.run_path(f"{folder}/predict.py")["Model"](folder)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                texts = json.loads(self.rfile.read(min(int(self.headers["Content-Length"]), 10**6)))
                found = model.outputs(texts)
            except (TypeError, ValueError):
                return self.send_error(400, "Send a JSON list of texts, of up to 1 MB")
            out = [{"label": model.labels[p.argmax()], "probability": float(max(p))} for p in found]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(out).encode())

    return ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)


if __name__ == "__main__":
    serve(*sys.argv[1:]).serve_forever()
