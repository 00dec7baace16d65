import java.net.URI;
import java.net.URLDecoder;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.time.OffsetDateTime;
import java.time.format.DateTimeFormatter;
import java.util.*;
import java.util.stream.Collectors;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import javax.security.auth.callback.*;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.*;

/** Takes a token that is an unexpired URL for kafka-cluster:Connect, signed with AWS's SigV4. */
public class IamValidator implements AuthenticateCallbackHandler {
    record Token(String value, Set<String> scope, long lifetimeMs, String principalName,
            Long startTimeMs) implements OAuthBearerToken {}

    private Map<String, ?> options;

    public void configure(Map<String, ?> all, String mechanism, List<AppConfigurationEntry> jaas) {
        options = jaas.get(0).getOptions();
    }

    public void close() {}

    public void handle(Callback[] callbacks) throws UnsupportedCallbackException {
        for (Callback each : callbacks) {
            if (!(each instanceof OAuthBearerValidatorCallback callback)) {
                throw new UnsupportedCallbackException(each);
            }
            try {
                callback.token(validated(callback.tokenValue()));
            } catch (Exception refusal) {
                callback.error("Access denied", null, null);
            }
        }
    }

    private Token validated(String token) throws Exception {
        URI url = new URI(new String(Base64.getUrlDecoder().decode(token)));
        Map<String, String> query = new TreeMap<>();
        for (String pair : url.getRawQuery().split("&")) {
            query.put(pair.split("=")[0], pair.split("=")[1]);
        }
        String signature = query.remove("X-Amz-Signature"), date = query.get("X-Amz-Date");
        query.remove("User-Agent");
        String scope = date.substring(0, 8) + "/" + options.get("region") + "/kafka-cluster/aws4_request";
        String request = String.join("\n", "GET", "/",
                query.entrySet().stream().map(Object::toString).collect(Collectors.joining("&")),
                "host:" + url.getHost(), "", "host", digest(""));
        byte[] key = ("AWS4" + options.get("secret")).getBytes();
        for (String part : scope.split("/")) {
            key = sign(key, part);
        }
        byte[] due = sign(key, String.join("\n", "AWS4-HMAC-SHA256", date, scope, digest(request)));
        long start = OffsetDateTime.parse(date, DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmssX"))
                .toInstant().toEpochMilli();
        long end = start + 1000 * Long.parseLong(query.get("X-Amz-Expires"));
        if (!HexFormat.of().formatHex(due).equals(signature) || end < System.currentTimeMillis()
                || !query.get("Action").equals("kafka-cluster%3AConnect")) {
            throw new SecurityException();
        }
        String credential = URLDecoder.decode(query.get("X-Amz-Credential"), StandardCharsets.UTF_8);
        return new Token(token, Set.of(), end, credential.split("/")[0], start);
    }

    private static String digest(String text) throws Exception {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text.getBytes()));
    }

    private static byte[] sign(byte[] key, String text) throws Exception {
        Mac mac = Mac.getInstance("HmacSHA256");
        mac.init(new SecretKeySpec(key, "HmacSHA256"));
        return mac.doFinal(text.getBytes());
    }
}
