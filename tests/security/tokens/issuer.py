"""An OpenID Connect issuer on loopback: the client credentials grant, and its keys as a JWKS."""

import base64
import json
import secrets
import time
from urllib.parse import parse_qsl

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa
from support.loopback import Handler, LoopbackServer

AUDIENCE = "kafka"
KEY = rsa.generate_private_key(65537, 2048)


class Issuer(LoopbackServer):
    """`answer = (503, {})` replaces each token."""

    def __init__(self, tls=None):
        super().__init__(_Handler, tls)
        self.secret = secrets.token_urlsafe(16)
        self.life = 600
        self.answer = None
        self.audience = AUDIENCE
        self.forms, self.issued = [], []

    def grant(self, authorization, form):
        self.forms.append(form)
        if self.answer:
            return self.answer
        if authorization != f"Basic {base64.b64encode(f'keylane:{self.secret}'.encode()).decode()}":
            return 401, {"error": "invalid_client", "error_description": "Bad client credentials"}
        now = int(time.time())
        claims = {"iss": self.url, "sub": "keylane", "aud": form.get("audience", self.audience)}
        claims |= {"iat": now, "exp": now + self.life, "jti": secrets.token_hex(8)}
        self.issued.append(token := jwt.encode(claims, KEY, "RS256", {"kid": "1"}))
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": self.life}


class _Handler(Handler):
    def do_GET(self):
        key = jwt.algorithms.RSAAlgorithm.to_jwk(KEY.public_key(), as_dict=True)
        self._answer(200, {"keys": [key | {"kid": "1", "alg": "RS256"}]})

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self._answer(*self.server.owner.grant(self.headers["Authorization"], form))

    def _answer(self, status, body):
        self.send(status, body if isinstance(body, bytes) else json.dumps(body).encode())
