import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.AlterConfigPolicy;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses topic settings as managed services do. A word in the topic's name picks the service. */
public class Managed implements CreateTopicPolicy, AlterConfigPolicy {
    public void validate(CreateTopicPolicy.RequestMetadata request) {
        check(request.topic(), request.configs());
    }

    public void validate(AlterConfigPolicy.RequestMetadata request) {
        check(request.resource().name(), request.configs());
    }

    private static void check(String topic, Map<String, String> settings) {
        settings.forEach((name, value) -> {
            if (!topic.startsWith("__") && !allows(topic, name, value)) {
                throw new PolicyViolationException("The service refuses " + name + "=" + value);
            }
        });
    }

    private static boolean allows(String topic, String name, String value) {
        boolean fixed = topic.contains("serverless");
        long cap = topic.contains("dedicated") ? 20971520 : topic.contains("tiny") ? 1048588 : 8388608;
        return switch (name) {
            case "max.message.bytes" -> Long.parseLong(value) <= cap;
            case "segment.bytes" -> !fixed && Long.parseLong(value) >= 52428800;
            case "segment.ms" -> !fixed && Long.parseLong(value) >= 14400000;
            case "delete.retention.ms" -> !fixed;
            default -> true;
        };
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
